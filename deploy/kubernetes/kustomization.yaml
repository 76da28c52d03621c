# Set the store and the two images here, or in an overlay. docs/deploy.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
  - service.yaml
configMapGenerator:
  - name: ckptd
    literals:
      - CKPTD_STORE=s3://my-bucket/runs
      - CKPTD_LOG_FORMAT=json
images:
  - name: ckptd
    newName: ckptd
    newTag: 0.2.0
  - name: trainer
    newName: my-trainer
    newTag: latest
# For a spill folder, uncomment these two lines, and set its size in spill.yaml.
# patches:
#   - {path: spill.yaml, target: {kind: Job}}
