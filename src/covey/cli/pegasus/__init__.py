"""The stand-ins for Pegasus's programs, through which a generator that is a run's script has its workflows run."""
