"""The process that holds one version. So a load, however slow or fatal, never touches a version that is serving."""
