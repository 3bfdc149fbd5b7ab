"""Group chats: their rules, and the node that runs them."""
