"""The protocols of chat front ends."""
