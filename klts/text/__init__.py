"""Records and their files, prompt templates, tokenizing and trimming."""
