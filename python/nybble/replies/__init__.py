"""How each model family writes reasoning and tool calls: parsing them, and enforcing them."""
