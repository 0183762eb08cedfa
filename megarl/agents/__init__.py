"""Episodes of several turns: conversations, tools, environments and the endpoint."""
