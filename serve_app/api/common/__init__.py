"""Request fields and reply formats that several APIs share."""
