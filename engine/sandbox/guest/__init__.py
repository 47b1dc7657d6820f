"""What runs inside the sandbox, with only the standard library.

A reply and its tests get an interpreter each. The tests call the reply's functions by message, and compare copies of
the results. So the reply can neither read the tests nor reach the verdict, whatever it does to its own interpreter.
"""
