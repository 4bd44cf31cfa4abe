def search(query: str) -> str:
    """Says it twice."""
    return query * 2
