"""Brings the driver's Python environment to hosts that lack it, or that should not read it from a shared disk.

contents.py chooses the files, and package.py writes them into one file behind the shell script header.sh. On a host,
that script unpacks them to a folder, below which each file has its old absolute path, and unpack.py mends the files
that name such paths. delivery.py takes the package from host to host, and paths.py points tasks at the copy.
"""
