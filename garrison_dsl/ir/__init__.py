"""The frozen values that pass from one stage of the compiler to the next."""
