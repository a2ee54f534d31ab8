"""Hides pandas from a host, which does not depend on it. Where it is installed, pyarrow imports it in every worker."""

raise ImportError("pandas is hidden from this process")
