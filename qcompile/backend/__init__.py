"""Capture, weight binding and the hand-over to Inductor. Every use of Dynamo's private API is in this package."""
