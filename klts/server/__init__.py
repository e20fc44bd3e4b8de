"""An HTTP server for the chat completions of OpenAI, as a client of the engine. It needs the extra `serve`."""
