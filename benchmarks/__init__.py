"""Benchmarks of tfconv beside other libraries. Run them on Linux, from the repository's root.

python -m benchmarks.layers     three passes of common layers, beside every installed peer
python -m benchmarks.networks   whole networks: time, memory and the first result
python -m benchmarks.cliffs     shapes on which libraries slow down or run out of memory
python -m benchmarks.scaling    more threads, and a larger batch
python -m benchmarks.startup    import, first call, a new size, and the cost of a call
python -m benchmarks.accuracy   errors on normal and on hard data
python -m benchmarks.chart      a picture of the results that `--json` saved
"""
