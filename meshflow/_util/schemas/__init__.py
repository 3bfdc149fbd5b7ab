"""Python types as JSON Schemas, and the JSON that models write as values of those types."""
