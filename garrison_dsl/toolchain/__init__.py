"""The compilers that Garrison runs, and the disk cache of what they make."""
