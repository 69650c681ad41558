"""The bounded cache in memory."""

import copy

from derivant._util.cache import BoundedCache


def test_the_entry_that_was_put_longest_ago_is_dropped():
    cache = BoundedCache(2)
    for key in "abac":
        cache.put(key, key.upper())
    assert [cache.get(key) for key in "abc"] == ["A", None, "C"]
    cache.discard("a")
    cache.discard("b")
    assert len(cache) == 1 and copy.deepcopy(cache).get("c") == "C"
