apiVersion: v2
name: ckptd
description: A checkpoint sidecar on each node, whose memory outlives the trainers' pods.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
