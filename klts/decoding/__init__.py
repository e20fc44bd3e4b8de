"""Arrays in, arrays out: guides, filters, random keys and the one decode loop."""
