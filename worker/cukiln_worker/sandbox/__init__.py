"""One confined child for each stage of a job.

    worker ──three descriptors──▶ fork server ──fork──▶ supervisor ──fork──▶ confined child

The fork server has imported and warmed the compilers, and never reads a request, so a child
inherits no secret, no connection and nothing of another job. The supervisor enforces the deadline
and cleans up. The child hands back only bytes and JSON, which the worker treats as untrusted.

A compiler that is slow to prepare has a dedicated fork server for each of its installations, since
a process can load only one of them. All other compilers share one.
"""
