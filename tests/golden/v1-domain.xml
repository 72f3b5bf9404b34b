<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>golden</name>
  <uuid>b3b1b1ee-cd48-4882-ae59-764f85b6ce1d</uuid>
  <metadata>
    <halite:enabled xmlns:halite="urn:halite:libvirt:1" previous-emulator="/usr/bin/qemu-system-x86_64" emulator="/var/lib/libvirt/golden/qemu-system-x86_64-halite"/>
  </metadata>
  <memory unit='KiB'>16384</memory>
  <currentMemory unit='KiB'>16384</currentMemory>
  <vcpu placement='static'>1</vcpu>
  <os>
    <type arch='x86_64' machine='pc-i440fx-7.2'>hvm</type>
    <loader type='rom'>/var/lib/libvirt/golden/rom</loader>
    <boot dev='hd'/>
  </os>
  <cpu mode='custom' match='exact' check='none'>
    <model fallback='forbid'>qemu64</model>
  </cpu>
  <clock offset='utc'/>
  <on_poweroff>destroy</on_poweroff>
  <on_reboot>restart</on_reboot>
  <on_crash>destroy</on_crash>
  <devices>
    <emulator>/var/lib/libvirt/golden/qemu-system-x86_64-halite</emulator>
    <disk type='file' device='disk'>
      <driver name='qemu' type='raw'/>
      <source file='/var/lib/libvirt/golden/disk.raw'/>
      <target dev='vda' bus='virtio'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x02' function='0x0'/>
    </disk>
    <controller type='usb' index='0' model='none'/>
    <controller type='pci' index='0' model='pci-root'/>
    <input type='mouse' bus='ps2'/>
    <input type='keyboard' bus='ps2'/>
    <audio id='1' type='none'/>
    <memballoon model='none'/>
  </devices>
  <qemu:commandline>
    <qemu:arg value='-global'/>
    <qemu:arg value='apic-common.vapic=off'/>
    <qemu:arg value='-object'/>
    <qemu:arg value='halite,id=halite'/>
  </qemu:commandline>
</domain>
