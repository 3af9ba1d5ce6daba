"""The releases of JAX that Smalti is tested with, as in pallas/compat/jax_version.py."""

# Oldest first. Extensions are built against the oldest, and the newest is the default.
JAX_RELEASES = [
    "0.10.2",
    "0.11.0",
    "0.11.1",
    "0.11.2",
    "0.12.0",
    "0.12.0.1",
    "0.12.1",
    "0.12.2",
]

def jax_repository(release):
    """The name of the repository that holds jax and jaxlib of this release."""
    return "jax_" + release.replace(".", "_")
