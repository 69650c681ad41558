"""`dv.ragged`: many shapes without many compiles."""
