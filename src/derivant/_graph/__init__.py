"""Recorded graphs and the linear programs that they lower to. No framework is imported here."""
