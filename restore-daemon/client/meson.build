librestore_sources += files(
  'bulletin.c',
  'client.c',
  'hold.c',
  'learning.c',
  'remote.c',
  'restore.c',
)
