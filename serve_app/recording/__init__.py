"""What becomes of a request once it has ended: its log line, and perhaps a recording in the store."""
