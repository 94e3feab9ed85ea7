"""How work is routed among children and ordered in queues."""
