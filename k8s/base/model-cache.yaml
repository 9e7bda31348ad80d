apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: baton-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
