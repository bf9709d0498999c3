"""TileLang templates, one for each kind of launch. Importing a module of this package imports TileLang."""
