"""The browser: search, open and find, in the form on which gpt-oss was trained."""
