"""Linux plumbing: the event loop, framed channels and process trees."""
