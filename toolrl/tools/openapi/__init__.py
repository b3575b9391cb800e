"""An OpenAPI file's operations as tools."""
