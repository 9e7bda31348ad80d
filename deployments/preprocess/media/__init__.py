"""Reading a conversation's images and PDFs, and giving the images their tokens."""
