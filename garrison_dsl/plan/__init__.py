"""What the passes make and the templates read: frozen values that never import TileLang."""
