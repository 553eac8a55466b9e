"""The built-in plugins. They import only `iceveil.api`, as any other plugin does."""
