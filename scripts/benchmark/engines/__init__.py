"""One module an engine, with a `started()` context and one function for each of its workloads.

A workload takes the folder of inputs and a folder to write in. It returns its result as rows or as
a frame in the calling process, or nothing if it writes files. The peers' modules import a library
only in the workloads that use it, so that no command pays for another's imports.
"""
