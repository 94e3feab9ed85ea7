"""What covey needs of Linux: an event loop, framed messages, sockets, and ways to start, measure and end processes."""
