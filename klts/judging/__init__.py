"""Whether a source supports a response, where it does, and whether the response answers the question."""
