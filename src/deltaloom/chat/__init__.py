"""Messages to tokens, and tokens to reasoning, text and tool calls."""
