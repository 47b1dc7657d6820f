"""The `unit_tests` reward: the code of a reply, run against the tests of its row."""
