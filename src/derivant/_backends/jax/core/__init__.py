"""What every feature needs of JAX: its arrays, its trees and its private interfaces."""
