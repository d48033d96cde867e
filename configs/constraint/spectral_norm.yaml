# A smoother network: no layer can stretch its input by more than a cap.
name: spectral_norm
spectral_norm: 2.0
