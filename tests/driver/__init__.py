"""Tests of whole builds: the pass trace, the disk cache and forking."""
