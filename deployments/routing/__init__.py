"""Which replica of the next stage a call goes to."""
