"""Workers in a job of OpenPBS or PBS Professional."""
