"""Tests of the code generators and the GPU simulator."""
