"""Reference implementations of whitening in NumPy."""

import numpy as np


def compute_zca(covariance, epsilon=0.0):
    values, vectors = np.linalg.eigh(covariance)
    return vectors / np.sqrt(values + epsilon) @ vectors.T


def compute_local_zca(covariance, neighbour_lists, epsilon=0.0):
    matrix = np.zeros_like(covariance)
    for centre, neighbours in enumerate(neighbour_lists):
        neighbours = sorted({centre, *neighbours})
        matrix[centre, neighbours] = compute_zca(covariance[np.ix_(neighbours, neighbours)], epsilon)[
            neighbours.index(centre)
        ]
    return matrix


def compute_covariance(samples):
    return np.cov(samples.T, bias=True)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
