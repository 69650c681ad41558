"""What every feature needs of PyTorch: its arrays, its trees and its private interfaces."""
