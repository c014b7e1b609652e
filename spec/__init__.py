"""Plain data that every layer shares: options, the manifest, element types and errors."""
