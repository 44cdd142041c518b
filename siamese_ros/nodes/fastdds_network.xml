<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS loses best-effort messages that do not fit its 512 KB shared-memory segment.
     This profile enlarges it, and keeps UDP for remote hosts. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shm</transport_id>
      <type>SHM</type>
      <segment_size>67108864</segment_size>
      <port_queue_capacity>4096</port_queue_capacity>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>udp</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_images" is_default_profile="true">
    <rtps>
      <!-- A new participant can miss the discovery reply, and then waits for the next
           announcement. The default announcement period is 3 s. -->
      <builtin>
        <discovery_config>
          <leaseAnnouncement>
            <sec>0</sec>
            <nanosec>250000000</nanosec>
          </leaseAnnouncement>
        </discovery_config>
      </builtin>
      <userTransports>
        <transport_id>large_shm</transport_id>
        <transport_id>udp</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
