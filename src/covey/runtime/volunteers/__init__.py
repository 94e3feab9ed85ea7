"""Volunteers, which are machines that are lent to a run by ticket.

A volunteer's launcher runs in the root's process (server/), and only its executor runs on the volunteer's machine
(agent/). Neither folder imports the other. What both need is in this one.
"""
