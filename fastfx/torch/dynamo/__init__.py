"""The Dynamo route, for modules that the direct route refuses. Importing a part loads Dynamo."""
