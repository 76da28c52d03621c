# Gives each pod a name, so that the ranks find train-0.train, and lets Prometheus find the sidecars.
apiVersion: v1
kind: Service
metadata:
  name: train
  labels: {app.kubernetes.io/name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: train}
  ports:
    - {name: ckptd, port: 8477}
