"""HTTP that knows no provider: requests, server-sent events, retries and URLs."""
